"""What needs only the database: grading, evaluating, calibrating, tables and reports."""
