"""Reads the config files of a local folder, a lone config file or a Hub repository."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.reports.text import summary

CONFIG = "config.json"
USE_FACTORY = "Pass a model of your own as file.py:factory."


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None
    subfolder: str = ""

    def holds(self, *patterns: str) -> bool:
        """Returns whether a file matches. A Hub repository is assumed to have one, and a lone config file has none."""
        path = Path(self.name)
        return not path.exists() or any(any((path / self.subfolder).glob(pattern)) for pattern in patterns)

    def read(self, *files: str) -> tuple[str, dict[str, Any]]:
        """Returns the name and the fields of the first of these JSON files that is there."""
        path, file = Path(self.name), files[0]
        if path.is_dir():
            folder = path / self.subfolder
            if not (file := next((each for each in files if (folder / each).is_file()), "")):
                raise BadInput(f"the folder {folder} holds no {files[0]}", "Name a folder that save_pretrained wrote.")
            path = folder / file
        elif not path.is_file():
            file, path = self._download(*files)
        with as_bad_input(f"cannot read {path} as JSON", "Correct the file, and save it as plain UTF-8."):
            fields = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(fields, dict):
            raise BadInput(f"{path} holds no JSON object", f"Use a {file} that save_pretrained wrote.")
        return file, fields

    def _download(self, *files: str) -> tuple[str, Path]:
        """Turns the Hub client's long errors into short ones."""
        name = self.name
        for file in files:
            try:
                return file, Path(hf_hub_download(name, file, revision=self.revision, subfolder=self.subfolder))
            except hub_errors.RemoteEntryNotFoundError:
                continue
            except hub_errors.GatedRepoError as error:
                raise BadInput(f"{name} is gated", "Accept its terms on the Hub, then run `hf auth login`.") from error
            except hub_errors.RevisionNotFoundError as error:
                remedy = "Pass one of its branches, tags or commits."
                raise BadInput(f"{name} has no revision {self.revision!r} on the Hub", remedy) from error
            except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
                raise BadInput(
                    f"{name} is neither a local folder nor a model on the Hub",
                    "Check the spelling. A private model needs `hf auth login`.",
                ) from error
            except Exception as error:
                # Offline, the cache may hold one of the other files.
                if not isinstance(error, hub_errors.LocalEntryNotFoundError) or not self._cached(files, file):
                    raise _unreachable(name, error.__cause__ or error) from error
        raise BadInput(f"{name} has no {files[0]} on the Hub", USE_FACTORY)

    def _cached(self, files: tuple[str, ...], after: str) -> bool:
        later = (str(Path(self.subfolder, file)) for file in files[files.index(after) + 1 :])
        return any(isinstance(try_to_load_from_cache(self.name, file, revision=self.revision), str) for file in later)


def _unreachable(name: str, cause: BaseException) -> BadInput:
    if (response := getattr(cause, "response", None)) is not None:
        return BadInput(
            f"{name} is not a local folder, and the Hub answers {response.status_code} for it",
            "Check the spelling and your access, or try again later.",
        )
    return BadInput(
        f"{name} is not a local folder, and the Hub cannot be reached ({summary(cause)})",
        "Check the network and HF_HUB_OFFLINE, or name a local folder.",
    )
