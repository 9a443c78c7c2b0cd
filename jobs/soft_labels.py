"""`memeray soft-labels` as a Ray job: ray job submit -- python jobs/soft_labels.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["soft-labels", *sys.argv[1:]])
