"""How each op is computed. The files match those of `ops`; importing one registers its kernels."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
