"""`memeray teacher` as a Ray job: ray job submit -- python jobs/teacher.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["teacher", *sys.argv[1:]])
