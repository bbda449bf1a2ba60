"""The process in which a standing node writes its own report on a delivered model."""

import os
import sys

from mmsub_client.folder import HospitalFolder
from mmsub_client.site_gate import conclude

if __name__ == "__main__":
    os.nice(19)
    hospital = HospitalFolder(sys.argv[1])
    conclude(hospital, hospital.approval(sys.argv[2]).agreement)
