"""One typed config a family: the keys of config.json that we use, with the defaults that transformers gives them."""
