modalities:
  image:
    slides: slides
    cache: slide_cache
