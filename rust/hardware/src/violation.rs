//! The one error of this crate.

use std::fmt;

/// A value that breaks a hardware rule.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Violation {
    /// The fields at fault and their values, such as `N = 12`.
    pub seen: String,
    pub rule: String,
    pub remedy: String,
}

pub type Result<T> = std::result::Result<T, Violation>;

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.seen, self.rule, self.remedy)
    }
}

impl std::error::Error for Violation {}

/// Builds a [`Violation`] from three format strings: what was seen, the rule and a remedy.
macro_rules! violation {
    ($seen:literal, $rule:literal, $remedy:literal) => {
        $crate::Violation {
            seen: format!($seen),
            rule: format!($rule),
            remedy: format!($remedy),
        }
    };
}

/// Returns a [`Violation`] unless the condition holds. Nothing is formatted when it does.
macro_rules! require {
    ($holds:expr, $seen:literal, $rule:literal, $remedy:literal) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::violation::violation!($seen, $rule, $remedy));
        }
    };
}

/// Declares an enum whose values print as, and parse from, the given names.
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($value:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($value,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$value,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$value => $text,)* }
            }

            /// Reads a name. `field` is what an error calls it.
            pub fn parse(field: &str, name: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|value| value.name() == name).ok_or_else(|| {
                    let known = [$($text,)*].join(", ");
                    $crate::violation::violation!(
                        "{field} = {name:?}", "this is not supported", "use one of {known}"
                    )
                })
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

pub(crate) use {named_enum, require, violation};

/// Writes `a, b or c`.
pub(crate) fn either<T: ToString>(choices: &[T]) -> String {
    let mut words: Vec<_> = choices.iter().map(T::to_string).collect();
    let last = words.pop().unwrap_or_default();
    if words.is_empty() {
        last
    } else {
        format!("{} or {last}", words.join(", "))
    }
}
