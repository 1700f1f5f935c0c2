package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"slices"
	"sync/atomic"

	resources "github.com/moby/buildkit/executor/resources/types"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// stepNetwork shares the jail's one link among the steps. Each needs a link of its own, which gVisor takes over.
type stepNetwork struct {
	bridge *netlink.Bridge
	own    *net.IPNet // a /16
	router net.IP
	joined atomic.Uint32
}

func newStepNetwork() (*stepNetwork, error) {
	uplink, err := netlink.LinkByName("eth0")
	if err != nil {
		return nil, err
	}
	addresses, err := netlink.AddrList(uplink, unix.AF_INET)
	if err != nil {
		return nil, err
	}
	own := addresses[0].IPNet
	n := &stepNetwork{own: own, router: net.IPv4(own.IP[0], own.IP[1], 0, 1)}
	// A bridge otherwise changes its address as its ports come and go.
	n.bridge = &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "steps", HardwareAddr: net.HardwareAddr{2, 0x53, 0, 0, 1, 0}}}
	if err := errors.Join(netlink.LinkAdd(n.bridge), netlink.AddrDel(uplink, &addresses[0]), netlink.LinkSetMaster(uplink, n.bridge)); err != nil {
		return nil, err
	}
	return n, n.address(n.bridge.Name, own)
}

// address sets a link up in the calling thread's namespace.
func (n *stepNetwork) address(name string, address *net.IPNet) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	return errors.Join(
		netlink.LinkSetUp(link),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: address}),
		netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: n.router}),
	)
}

// newNamespace makes a step's network namespace at path. Without a link it has only its loopback.
func (n *stepNetwork) newNamespace(path string, linked bool) (stepNamespace, error) {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this function
		done <- n.enterNew(path, linked)
	}()
	return stepNamespace(path), <-done
}

func (n *stepNetwork) enterNew(path string, linked bool) error {
	outside, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer outside.Close()
	inside, err := netns.New()
	if err != nil {
		return err
	}
	defer inside.Close()
	if err := errors.Join(
		os.WriteFile(path, nil, 0o600),
		unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""),
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}),
	); err != nil || !linked {
		return err
	}
	number := n.joined.Add(1)
	port := netlink.NewLinkAttrs()
	port.Name, port.MasterIndex, port.Flags = fmt.Sprint("step", number), n.bridge.Index, net.FlagUp
	pair := netlink.NewVeth(port)
	pair.PeerName, pair.PeerNamespace = "eth0", netlink.NsFd(inside)
	if err := outside.LinkAdd(pair); err != nil {
		return err
	}
	own := net.IPv4(n.own.IP[0], n.own.IP[1], byte(1+number>>8), byte(number))
	return n.address(pair.PeerName, &net.IPNet{IP: own, Mask: n.own.Mask})
}

type stepNamespace string

func (path stepNamespace) Set(spec *specs.Spec) error {
	others := slices.DeleteFunc(spec.Linux.Namespaces, func(each specs.LinuxNamespace) bool { return each.Type == specs.NetworkNamespace })
	spec.Linux.Namespaces = append(others, specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: string(path)})
	return nil
}

func (path stepNamespace) Close() error { return unix.Unmount(string(path), unix.MNT_DETACH) }

func (stepNamespace) Sample() (*resources.NetworkSample, error) { return nil, nil }
