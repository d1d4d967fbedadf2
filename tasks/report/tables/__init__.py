"""Results as tables: for a terminal, a paper or a spreadsheet."""
