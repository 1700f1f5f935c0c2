// Set-up adds this file to gVisor's trace sink, which discards, uncounted, a record whose text is not UTF-8.

package remote

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// marshalEscaped writes each byte that is not UTF-8 as a NUL and two hex digits. No path or argument holds a NUL,
// so the sensor can tell these from anything that was typed.
func marshalEscaped(msg proto.Message) ([]byte, error) {
	msg = proto.Clone(msg)
	escapeMessage(msg.ProtoReflect())
	return proto.Marshal(msg)
}

func escapeMessage(message protoreflect.Message) {
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch held := value.Interface().(type) {
		case string:
			message.Set(field, escape(held))
		case protoreflect.Message:
			escapeMessage(held)
		case protoreflect.List:
			for i := 0; field.Kind() == protoreflect.StringKind && i < held.Len(); i++ {
				held.Set(i, escape(held.Get(i).String()))
			}
		}
		return true
	})
}

func escape(text string) protoreflect.Value {
	var escaped strings.Builder
	for len(text) > 0 {
		character, size := utf8.DecodeRuneInString(text)
		if character == utf8.RuneError && size == 1 {
			fmt.Fprintf(&escaped, "\x00%02x", text[0])
		} else {
			escaped.WriteString(text[:size])
		}
		text = text[size:]
	}
	return protoreflect.ValueOfString(escaped.String())
}
