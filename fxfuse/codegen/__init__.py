"""From a spec to Triton source and launch geometry. Nothing here knows about FX or imports Triton."""
