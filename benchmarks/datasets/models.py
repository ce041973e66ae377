"""The pretrained models. Their libraries are slow to import, so each is imported when it is needed."""

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DINO = "facebook/dinov2-small"

MAX_TOKENS = 64  # the published tables embed this much of a text
DINO_SIDE = 224  # pixels, the size that the model is usually given
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TILES_PER_BATCH = 32  # keeps the activations small


def embed_texts(texts: list[str], model: str = MINILM) -> np.ndarray:
    """Mean-pooled float32 embeddings of unit length."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model)
    encoder.max_seq_length = MAX_TOKENS
    return encoder.encode(texts, normalize_embeddings=True, show_progress_bar=True)


def rerank(pairs: list[tuple[str, str]]) -> np.ndarray:
    """A logit for each (query, document)."""
    from sentence_transformers import CrossEncoder

    return CrossEncoder(RERANKER).predict(pairs, activation_fn=torch.nn.Identity(), show_progress_bar=True)


@torch.inference_mode()
def embed_tiles(tiles: np.ndarray) -> np.ndarray:
    """The class token of each grey uint8 tile in `[N, height, width]`."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(DINO)
    tokens = []
    for start in tqdm(range(0, len(tiles), TILES_PER_BATCH), desc="Batches"):
        pixels = torch.stack([_dino_input(tile) for tile in tiles[start : start + TILES_PER_BATCH]])
        tokens.append(model(pixel_values=pixels).pooler_output.clone())  # a view would keep every token
    return torch.cat(tokens).numpy()


def _dino_input(tile: np.ndarray) -> torch.Tensor:
    image = Image.fromarray(tile).resize((DINO_SIDE, DINO_SIDE), Image.Resampling.BICUBIC).convert("RGB")
    standardised = (np.asarray(image, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return torch.from_numpy(standardised).permute(2, 0, 1)
