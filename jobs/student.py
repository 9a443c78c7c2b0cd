"""`memeray student` as a Ray job: ray job submit -- python jobs/student.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["student", *sys.argv[1:]])
