"""A loaded model as every entry point sees it, with no word of any protocol."""
