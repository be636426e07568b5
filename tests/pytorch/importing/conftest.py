from relax_models import device  # noqa: F401
