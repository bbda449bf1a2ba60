modalities:
  graph:
    slides: slides
    cache: slide_cache
