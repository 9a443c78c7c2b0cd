"""`memeray promote` as a Ray job: ray job submit -- python jobs/promote.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["promote", *sys.argv[1:]])
