# `guards.sh FOLDER [NODE]` is the first process of the test cluster's namespaces, or of one node's within them.
# kubelet writes machine-wide sysctls unless it is stopped from doing so, which is what all of this is for.
set -eu
folder=$1
mount --make-rprivate /
ip link set lo up

if [ $# = 1 ]; then
    mount --bind "$folder" "$folder"
    mount -t tmpfs tmpfs /run
    for path in / /sys /dev; do mount -o remount,bind,ro "$path"; done
    mount --bind /proc/sys /proc/sys && mount -o remount,bind,ro /proc/sys
    ip link add nodes type bridge
    ip address add 10.88.0.1/24 dev nodes
    ip link set nodes up
else
    own=$folder/$2
    hostname "$2"
    mount --bind /proc/sys /proc/sys
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        name=${setting%=*}
        echo "${setting#*=}" >"$own/${name##*/}"
        mount --bind "$own/${name##*/}" "/proc/sys/$name"
    done
    mount -o remount,bind,ro /proc/sys
    mount -t sysfs -o ro sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in $CONTROLLERS; do
        mkdir "/sys/fs/cgroup/$controller"
        [ "$controller" = systemd ] && option=none,name=systemd || option=$controller
        mount -t cgroup -o "$option" cgroup "/sys/fs/cgroup/$controller"
    done
    for path in /run /tmp /var/log; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
    mount --bind "$own/lib" /var/lib
    mount --bind /dev/null /dev/kmsg
    mount --make-rshared /
fi

echo ready
while :; do sleep 1000 & wait; done # a shell reaps orphans as it waits
