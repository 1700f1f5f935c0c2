#!/busybox sh
# The guest's first process. It mounts the root and becomes the engine. If it fails, the kernel panics and the
# monitor exits, with the reason on the console.
set -e
load() {
    for module in /modules/$1/*.ko; do
        if [ -f "$module" ]; then insmod "$module"; fi
    done
}
/busybox mount -t proc proc /proc  # through which the shell finds the other commands
mount -t devtmpfs dev /dev
load root
mount -t erofs -o ro /dev/vda /lower

# A runtime's first start is its slowest, so it has that in time that nothing else wants. A spare has plenty.
warm_up() {
    read -r self _ < /proc/self/stat
    renice 19 -p "$self"  # Debian's busybox has no `nice`
    mount -t proc proc /lower/proc
    for runtime in ${stockade_runtimes//,/ }; do chroot /lower "$runtime" --version; done
}
export PATH=/usr/sbin:/usr/bin
# All this goes on while Python starts, and the engine waits for it.
(
    cat /lower/usr/bin/python3 > /dev/null &
    load "$stockade_channel"
    load network
    ip link set eth0 name uplink
    wait
    : > /stockade/drivers-loaded
) &
export stockade_drivers=$!
warm_up > /stockade/warm-up &

# The root disk is never written. What root changes in the guest lands on the cell's scratch disk, within its budget.
mount -t ext4 -o noatime,nobarrier,noinit_itable,no_prefetch_block_bitmaps /dev/vdc /scratch
cd /scratch
mkdir -p guest/upper/stockade guest/work guest/srv
mount -t overlay -o lowerdir=/lower,upperdir=/scratch/guest/upper,workdir=/scratch/guest/work,volatile root /root
mount -o bind guest/srv /root/srv
mount -o bind /stockade /root/stockade

cd /root
mount -o move /root /
export HOME=/root
# Loading modules makes no garbage, so the collector waits until the engine serves. Most are the standard library's,
# so that is searched first.
exec chroot . /usr/bin/python3 -S -B -c '
import gc, sys
gc.disable()
sys.path = [*sys.path[1:], "/stockade"]
from stockade.engine.guest import boot
boot()'
