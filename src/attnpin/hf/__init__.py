"""All that knows transformers."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"This needs transformers, which can't be imported ({error}). "
        "Install it with: pip install 'transformers>=5.6'"
    ) from error
