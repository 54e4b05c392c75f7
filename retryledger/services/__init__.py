"""The use cases, which the Ledger, the commands and the dashboard all call."""
