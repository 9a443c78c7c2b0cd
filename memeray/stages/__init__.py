"""One file per stage: settings in, artifact out.

The driver plans with these modules, so torch is imported only inside the functions that workers run.
"""
