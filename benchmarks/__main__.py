"""Print the tables of docs/performance.md in turn. This takes about three hours on two cores."""

import subprocess
import sys

for name in (
    "gpu",
    "fast",
    "winner",
    "limits",
    "precision",
    "peers",
    "commands",
    "exports",
    "cluster",
):
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
