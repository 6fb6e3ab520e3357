"""Labels pictures by their CLIP features. Usage: clip_labels.py [MODEL]"""

import sys

import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import fxfuse

name = sys.argv[1] if len(sys.argv) > 1 else "openai/clip-vit-base-patch32"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = fxfuse.optimize(transformers.CLIPModel.from_pretrained(name).to(device))
processor = transformers.CLIPProcessor.from_pretrained(name)

colours = ["red", "green", "blue"]
labels = [f"a {colour} square" for colour in colours]
pictures = [Image.new("RGB", (64, 64), colour) for colour in colours]
with torch.inference_mode():
    texts = model.get_text_features(**processor(text=labels, padding=True, return_tensors="pt").to(device))
    images = model.get_image_features(**processor(images=pictures, return_tensors="pt").to(device))
    similarities = F.cosine_similarity(images.pooler_output[:, None], texts.pooler_output, dim=-1)
for colour, row in zip(colours, similarities, strict=True):
    print(f"{colour:6}is most like {labels[row.argmax()]!r} ({row.max():.2f})")
