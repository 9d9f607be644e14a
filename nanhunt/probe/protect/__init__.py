"""Write protection: the script's writes land in a scratch folder. See docs/safety.md."""
