"""Searches with sentence embeddings, then reranks with a cross-encoder. Usage: embeddings.py [EMBEDDER RERANKER]"""

import sys

from sentence_transformers import CrossEncoder, SentenceTransformer

import fxfuse

names = sys.argv[1:] or ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
embedder = fxfuse.optimize(SentenceTransformer(names[0]))
reranker = fxfuse.optimize(CrossEncoder(names[1]))

question = "How do I bake bread?"
passages = ["Knead the dough and let it rise.", "The train leaves at nine.", "Bread needs a hot oven."]
embeddings = embedder.encode([question, *passages])
similarities = embedder.similarity(embeddings[:1], embeddings[1:])[0]
relevances = reranker.predict([(question, passage) for passage in passages])
for passage, similarity, relevance in zip(passages, similarities, relevances, strict=True):
    print(f"similarity {similarity:5.2f}, relevance {relevance:6.2f}: {passage}")
