"""Writes the reference pages that follow from the source. Run `python -m docs.generate` in the repository's root."""

from pathlib import Path

from docs.generate import cli_page, job_file_page, job_schema, python_api_page

DOCS = Path(__file__).parents[1]
SCHEMA = DOCS / "job-file.schema.json"
RENDERERS = {
    DOCS / "reference/cli.md": cli_page.render,
    DOCS / "reference/python-api.md": python_api_page.render,
    DOCS / "reference/job-file.md": job_file_page.render,
    SCHEMA: job_schema.render,
}
