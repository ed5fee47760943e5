"""From a request's schema, regex or choices to a checked grammar."""
