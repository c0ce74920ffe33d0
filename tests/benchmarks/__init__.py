import main  # noqa: F401 (loads the checkout as the package `podium`)
