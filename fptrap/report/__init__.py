"""Reports as text, JSON and HTML. Import the module that you need: this one loads nothing."""
