"""How the page is drawn, with NiceGUI. Each part follows the state in `work/`, and calls its methods."""
