from docs.generate import RENDERERS

for path, render in RENDERERS.items():
    path.write_text(render(), encoding="utf-8")
