//! Registers a Rust struct as a reflected subclass of TVM's `Attrs`.
//!
//! The tvm-ffi crate can use types that C++ has registered, but cannot register one, so this goes
//! through the C API. Reflection then gives keywords, repr, equality, hashing and serialisation.

use std::ffi::c_void;

use tvm_ffi::tvm_ffi_sys::TVMFFIFieldFlagBitMask::kTVMFFIFieldFlagBitMaskHasDefault;
use tvm_ffi::tvm_ffi_sys::TVMFFISEqHashKind::kTVMFFISEqHashKindTreeNode;
use tvm_ffi::tvm_ffi_sys::{
    TVMFFIAny, TVMFFIByteArray, TVMFFIFieldInfo, TVMFFIFieldSetter, TVMFFITypeKeyToIndex,
    TVMFFITypeMetadata, TVMFFITypeRegisterAttr,
};
use tvm_ffi::{
    Any, AnyCompatible, AnyView, Array, DLDataType, Error, Function, ObjectArc, ObjectCore,
    ObjectRefCore, Result, String, TypeIndex, check_safe_call,
};

use crate::boundary::{catch_panic, convert, function};

/// The published bindings lack these. The next line hides them from maturin.
/// cbindgen:ignore
#[allow(unused_doc_comments)]
unsafe extern "C" {
    fn TVMFFITypeGetOrAllocIndex(
        type_key: *const TVMFFIByteArray,
        static_type_index: i32,
        type_depth: i32,
        num_child_slots: i32,
        child_slots_can_overflow: i32,
        parent_type_index: i32,
    ) -> i32;
    fn TVMFFITypeRegisterField(type_index: i32, info: *const TVMFFIFieldInfo) -> i32;
    fn TVMFFITypeRegisterMetadata(type_index: i32, metadata: *const TVMFFITypeMetadata) -> i32;
}

/// A type that a reflected field can have.
pub trait FieldType: AnyCompatible + Clone {
    const STATIC_INDEX: TypeIndex;
    /// The type in tvm-ffi's JSON notation, from which Python takes its signatures.
    const SCHEMA: &str;
    /// What the field holds between an object's creation and its initialisation.
    fn blank() -> Self;
}

macro_rules! field_type {
    ($type:ty, $index:ident, $schema:literal, $blank:expr) => {
        impl FieldType for $type {
            const STATIC_INDEX: TypeIndex = TypeIndex::$index;
            const SCHEMA: &str = $schema;
            fn blank() -> Self {
                $blank
            }
        }
    };
}

field_type!(bool, kTVMFFIBool, r#"{"type":"bool"}"#, false);
field_type!(i64, kTVMFFIInt, r#"{"type":"int"}"#, 0);
field_type!(String, kTVMFFIStr, r#"{"type":"ffi.String"}"#, "".into());
field_type!(
    DLDataType,
    kTVMFFIDataType,
    r#"{"type":"DataType"}"#,
    DLDataType {
        code: 0,
        bits: 0,
        lanes: 0
    }
);
field_type!(
    Array<i64>,
    kTVMFFIArray,
    r#"{"type":"ffi.Array","args":[{"type":"int"}]}"#,
    Array::new(Vec::new())
);

/// Declares `$fields`, a plain struct; `$object`, the heap object that holds one after its header;
/// and `$name`, a counted reference to that, under the type key `$key`.
macro_rules! reflected_attrs {
    (
        $(#[$doc:meta])*
        $name:ident($object:ident, $key:literal) holds $fields:ident {
            $($field:ident: $type:ty $(= $default:expr)?,)*
        }
    ) => {
        #[doc = concat!("The fields of [`", stringify!($name), "`].")]
        #[repr(C)]
        #[derive(Clone)]
        #[allow(non_snake_case)]
        pub struct $fields { $(pub $field: $type,)* }

        #[repr(C)]
        #[derive(Object)]
        #[type_key = $key]
        #[type_final]
        pub struct $object {
            base: AttrsObj,
            fields: $fields,
        }

        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, ObjectRef)]
        pub struct $name {
            data: ObjectArc<$object>,
        }

        impl $name {
            /// Makes the object, unless the fields break a hardware rule.
            pub fn new(fields: $fields) -> tirx_hardware::Result<Self> {
                fields.describe()?;
                Ok(Self::unchecked(fields))
            }

            fn unchecked(fields: $fields) -> Self {
                let base = AttrsObj { base: Object::new() };
                Self { data: ObjectArc::new($object { base, fields }) }
            }
        }

        impl std::ops::Deref for $name {
            type Target = $fields;
            fn deref(&self) -> &$fields {
                &self.data.fields
            }
        }

        impl From<$name> for Attrs {
            fn from(attrs: $name) -> Self {
                // SAFETY: the object is `repr(C)` and begins with its base.
                let data = unsafe { ObjectArc::from_raw(ObjectArc::into_raw(attrs.data).cast()) };
                Self { data }
            }
        }

        impl $crate::reflection::Reflected for $name {
            fn blank() -> Self {
                Self::unchecked($fields { $($field: $crate::reflection::FieldType::blank(),)* })
            }

            fn duplicate(&self) -> Self {
                Self::unchecked(self.data.fields.clone())
            }

            fn register_fields(type_index: i32) -> tvm_ffi::Result<()> {
                use $crate::reflection::register_field;
                $(
                    let offset = std::mem::offset_of!($object, fields.$field);
                    let default = None::<$type>$(.or(Some($default)))?;
                    // SAFETY: the offset and the type are those of this field.
                    unsafe { register_field(type_index, stringify!($field), offset, default)? };
                )*
                Ok(())
            }
        }
    };
}

pub(crate) use reflected_attrs;

/// A reference to an object that `reflected_attrs!` declared.
pub trait Reflected: ObjectRefCore + AnyCompatible + 'static {
    fn blank() -> Self;
    fn duplicate(&self) -> Self;
    fn register_fields(type_index: i32) -> Result<()>;
}

pub fn type_index(key: &str) -> Result<i32> {
    let mut index = 0;
    // SAFETY: both pointers outlive the call.
    unsafe { check_safe_call!(TVMFFITypeKeyToIndex(&bytes(key), &mut index))? };
    Ok(index)
}

/// Does for `T` what `refl::ObjectDef` does for a C++ class.
pub fn register_type<T: Reflected>() -> Result<()> {
    let (key, depth) = (T::ContainerType::TYPE_KEY, T::ContainerType::TYPE_DEPTH);
    let parent = type_index("ir.Attrs")?;
    let metadata = TVMFFITypeMetadata {
        doc: bytes(""),
        creator: Some(create::<T>),
        total_size: size_of::<T::ContainerType>() as i32,
        structural_eq_hash_kind: kTVMFFISEqHashKindTreeNode as i32,
    };
    // SAFETY: tvm-ffi copies the key and the metadata.
    let index = unsafe { TVMFFITypeGetOrAllocIndex(&bytes(key), -1, depth, 0, 0, parent) };
    unsafe { check_safe_call!(TVMFFITypeRegisterMetadata(index, &metadata))? };
    T::register_fields(index)?;
    set_type_attr(index, "__ffi_new__", function(|_| Ok(T::blank())))?;
    set_type_attr(
        index,
        "__ffi_shallow_copy__",
        function(|args| Ok(args.take::<T>()?.duplicate())),
    )?;
    Function::get_global("ffi._RegisterFFIInit")?.call_tuple((index,))?;
    Ok(())
}

/// # Safety
/// Objects of the type must hold an `F` at `offset` from the start of their header.
pub unsafe fn register_field<F: FieldType>(
    type_index: i32,
    name: &str,
    offset: usize,
    default: Option<F>,
) -> Result<()> {
    let metadata = format!(r#"{{"type_schema":{:?}}}"#, F::SCHEMA);
    let info = TVMFFIFieldInfo {
        name: bytes(name),
        doc: bytes(""),
        metadata: bytes(&metadata),
        flags: if default.is_some() {
            kTVMFFIFieldFlagBitMaskHasDefault as i64
        } else {
            0
        },
        size: size_of::<F>() as i64,
        alignment: align_of::<F>() as i64,
        offset: offset as i64,
        getter: Some(get::<F>),
        setter: set::<F> as TVMFFIFieldSetter as *mut c_void,
        // SAFETY: the registry lives as long as the process, and so may the default.
        default_value_or_factory: unsafe { Any::into_raw_ffi_any(default.into()) },
        field_static_type_index: F::STATIC_INDEX as i32,
    };
    // SAFETY: tvm-ffi copies the record and its strings.
    unsafe { check_safe_call!(TVMFFITypeRegisterField(type_index, &info)) }
}

fn set_type_attr(type_index: i32, name: &str, value: impl Into<Any>) -> Result<()> {
    // SAFETY: the pointers outlive the call, which takes its own reference to the value.
    unsafe {
        check_safe_call!(TVMFFITypeRegisterAttr(
            type_index,
            &bytes(name),
            value.into().as_data_ptr()
        ))
    }
}

fn bytes(text: &str) -> TVMFFIByteArray {
    TVMFFIByteArray::new(text.as_ptr(), text.len())
}

/// Runs a callback under tvm-ffi's convention: 0, or -1 with the error raised.
fn status(body: impl FnOnce() -> Result<()>) -> i32 {
    catch_panic(body)
        .inspect_err(Error::set_raised)
        .map_or(-1, |()| 0)
}

unsafe extern "C" fn create<T: Reflected>(result: *mut *mut c_void) -> i32 {
    status(|| {
        // SAFETY: the caller gives a slot, and takes over the reference.
        unsafe {
            *result = ObjectArc::into_raw(T::into_data(T::blank()))
                .cast_mut()
                .cast()
        };
        Ok(())
    })
}

unsafe extern "C" fn get<F: FieldType>(field: *mut c_void, result: *mut TVMFFIAny) -> i32 {
    status(|| {
        // SAFETY: `field` is at the offset that was registered with this getter.
        unsafe { *result = Any::into_raw_ffi_any((*field.cast::<F>()).clone().into()) };
        Ok(())
    })
}

unsafe extern "C" fn set<F: FieldType>(field: *mut c_void, value: *const TVMFFIAny) -> i32 {
    status(|| {
        // SAFETY: as in `get`, and an `AnyView` is a `TVMFFIAny`.
        unsafe { *field.cast::<F>() = convert(*value.cast::<AnyView>())? };
        Ok(())
    })
}
