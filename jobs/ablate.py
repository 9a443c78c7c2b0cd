"""`memeray ablate` as a Ray job: ray job submit -- python jobs/ablate.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["ablate", *sys.argv[1:]])
