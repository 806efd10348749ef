"""Prints docs/changes.md, from the declarations of the patches."""

from itertools import groupby
from operator import itemgetter

from threadctx._patching.listing import declarations

print("""\
# What threadctx changes in other libraries

<!-- Generated: python build_tools/changes_page.py > docs/changes.md -->

Importing threadctx patches nothing. Each patch below is applied once you have imported its library
and used its feature, or entered a scope if it names no feature. Patches are never undone.
`GpuMiddleware`, `claim_gpu()` and gunicorn's hooks all turn on inheritance. To notice imports,
threadctx adds one finder to `sys.meta_path`.

If a patch does not fit your version of a library, it changes nothing and you get a warning, or an
error if work could go to the wrong GPU. `report()["changes"]` shows which ones are applied.\
""")
for library, patches in groupby(declarations(), key=itemgetter(0)):
    print(f"\n## {library}\n")
    for _, what, effect in patches:
        name = what.replace("__", r"\_\_")
        print(f"- **{name}:** {effect}")
