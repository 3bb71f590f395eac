"""Starting a run: from run.sh, or as a Slurm job.

run.sh passes through here before anything is installed, so this file imports nothing.
"""
