"""One file a model. `config.models` lists them, and `recipes.retrieval` makes candidates."""
