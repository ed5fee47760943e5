"""A checkpoint's tokenizer, as one tokenizer.json that gives the ids that transformers gives."""
