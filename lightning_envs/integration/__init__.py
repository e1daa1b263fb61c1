"""How the package gets into Lightning. `import torch` imports this file, so it stays empty."""
