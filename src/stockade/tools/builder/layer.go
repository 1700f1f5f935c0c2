package main

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/continuity/sysx"
)

const overlayPrefix = "user.overlay."

var entryTypes = map[uint32]byte{
	syscall.S_IFREG: tar.TypeReg,
	syscall.S_IFDIR: tar.TypeDir,
	syscall.S_IFLNK: tar.TypeSymlink,
	syscall.S_IFIFO: tar.TypeFifo,
}

// writeLayer writes an upper folder of overlayfs as an OCI layer. BuildKit's own way would leave out every extended
// attribute but capabilities, where Docker keeps the folder itself.
func writeLayer(output io.Writer, root string) error {
	layer := layerWriter{tar.NewWriter(output), map[uint64]string{}, make([]byte, 1<<18)}
	err := filepath.Walk(root, func(source string, file fs.FileInfo, err error) error {
		if err != nil || source == root {
			return err
		}
		return layer.add(source, source[len(root)+1:], file.Sys().(*syscall.Stat_t))
	})
	return errors.Join(err, layer.Close())
}

type layerWriter struct {
	*tar.Writer
	firstNames map[uint64]string // by inode
	buffer     []byte
}

func (w layerWriter) add(source, name string, status *syscall.Stat_t) error {
	if status.Mode&syscall.S_IFMT == syscall.S_IFCHR && status.Rdev == 0 {
		return w.WriteHeader(&tar.Header{Name: path.Join(path.Dir(name), ".wh."+path.Base(name))})
	}
	kind, isKept := entryTypes[status.Mode&syscall.S_IFMT]
	if !isKept { // a socket, which is of no use without its listener
		return nil
	}
	if kind != tar.TypeDir && status.Nlink > 1 {
		if first, seen := w.firstNames[status.Ino]; seen {
			return w.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
		}
		w.firstNames[status.Ino] = name
	}
	attributes, isOpaque, err := attributesOf(source)
	if err != nil {
		return err
	}
	header := &tar.Header{
		Typeflag: kind, Name: name, Mode: int64(status.Mode & 0o7777), Uid: int(status.Uid), Gid: int(status.Gid),
		ModTime: time.Unix(status.Mtim.Sec, 0), PAXRecords: attributes,
	}
	switch kind {
	case tar.TypeReg:
		header.Size = status.Size
	case tar.TypeSymlink:
		if header.Linkname, err = os.Readlink(source); err != nil {
			return err
		}
	}
	if err := w.WriteHeader(header); err != nil {
		return err
	}
	if isOpaque && kind == tar.TypeDir {
		return w.WriteHeader(&tar.Header{Name: name + "/.wh..wh..opq"})
	}
	if header.Size == 0 {
		return nil
	}
	content, err := os.Open(source)
	if err != nil {
		return err
	}
	defer content.Close()
	_, err = io.CopyBuffer(w.Writer, io.LimitReader(content, header.Size), w.buffer)
	return err
}

func attributesOf(source string) (records map[string]string, isOpaque bool, err error) {
	names, err := sysx.LListxattr(source)
	if err != nil {
		return nil, false, err
	}
	records = map[string]string{}
	for _, name := range names {
		value, err := sysx.LGetxattr(source, name)
		if err != nil {
			return nil, false, err
		}
		if own, isOverlays := strings.CutPrefix(name, overlayPrefix); !isOverlays {
			records["SCHILY.xattr."+name] = string(value)
		} else if own == "opaque" {
			isOpaque = string(value) == "y"
		}
	}
	return records, isOpaque, nil
}
