"""Results as text and files. No analysis happens here."""
