"""One self-contained HTML page about one store, or several."""
