from benchmarks.accelerator.offline import use_the_pack

use_the_pack()

from benchmarks.accelerator.runs import main  # noqa: E402 (It needs the pack's libraries.)

main()
