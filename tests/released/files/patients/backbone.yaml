modalities:
  encoded:
    slides: slides
    cache: slide_cache
    weights: encoder
