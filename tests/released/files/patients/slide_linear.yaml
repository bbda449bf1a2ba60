modalities:
  image: &id001
    slides: slides
    cache: slide_cache
  graph: *id001
