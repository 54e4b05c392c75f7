"""Prints a made-up log: in a 30-minute outage, five jobs each retry every ten seconds."""

import json
from datetime import UTC, datetime, timedelta

START = datetime(2025, 3, 4, 9, tzinfo=UTC)

for second in range(0, 1801, 10):
    for order in range(1, 6):
        line = {
            "time": (START + timedelta(seconds=second)).isoformat(),
            "method": "POST",
            "url": f"https://shop.example/orders/{order}",
            "status": 503 if second < 1800 else 200,
        }
        print(json.dumps(line))
