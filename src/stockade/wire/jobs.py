"""Work that has to stand on the cells' own host, such as planting a flag there, for a client that is elsewhere."""

from typing import Literal

from stockade.wire.message import Done, Request

JobName = Literal["assure", "doctor", "drill", "flag", "image", "program"]


class RunJob(Request[Done]):
    """The warden runs the user's side of Stockade as the caller's account, and reads nothing that passes.

    The body is the job's input, and its end stops the job.
    """

    name: JobName
