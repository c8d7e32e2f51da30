"""Plain records that every layer reads. This package imports nothing else of attnpin."""
