"""The job file's schema and its YAML syntax. `jobs/job_file.py` loads one."""
