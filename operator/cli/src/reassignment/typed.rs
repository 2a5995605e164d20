//! Reads a node into a type, with the repairs that any file gets. An unknown field is refused.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};

use super::node::{Node, Value};
use super::placements::Collector;
use super::text::{NO_POINT, READ_WHOLE, whole};
use super::{Refusal, names};

pub(super) fn typed<T: DeserializeOwned>(node: &Node, found: &mut Collector) -> Result<T, Refusal> {
    let found = RefCell::new(found);
    let reader = Reader { node, is_key: false, is_item: false, found: &found };
    T::deserialize(reader).map_err(|misfit| reader.locate(misfit))
}

#[derive(Debug, thiserror::Error)]
enum Misfit {
    /// As serde reports it, with no place yet.
    #[error("{0}")]
    Here(String),
    #[error(transparent)]
    At(#[from] Refusal),
}

impl de::Error for Misfit {
    fn custom<T: Display>(cause: T) -> Self {
        Self::Here(cause.to_string().chars().filter(|c| !c.is_control()).take(200).collect())
    }
}

#[derive(Clone, Copy)]
struct Reader<'a, 'f, 't> {
    node: &'a Node<'a>,
    /// JSON quotes a key even where it is a number.
    is_key: bool,
    /// Every list of numbers is one of broker ids.
    is_item: bool,
    found: &'a RefCell<&'f mut Collector<'t>>,
}

impl<'a> Reader<'a, '_, '_> {
    fn of(self, node: &'a Node<'a>) -> Self {
        Self { node, is_key: false, is_item: false, ..self }
    }

    fn locate(self, misfit: Misfit) -> Refusal {
        match misfit {
            Misfit::Here(cause) => self.found.borrow().refuse(self.node.at, cause),
            Misfit::At(refusal) => refusal,
        }
    }

    fn located<T>(self, outcome: Result<T, Misfit>) -> Result<T, Misfit> {
        outcome.map_err(|misfit| self.locate(misfit).into())
    }

    fn refuse(self, cause: String) -> Misfit {
        self.locate(Misfit::Here(cause)).into()
    }

    fn check_decoded(self) -> Result<(), Refusal> {
        self.found.borrow().input.check(self.node.at, self.node.text().unwrap_or_default())
    }

    fn number<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        self.check_decoded()?;
        let number = self.node.word().and_then(|it| whole(it).parse::<serde_json::Number>().ok());
        let Some(number) = number.filter(|it| !it.is_f64()) else {
            return Err(
                self.refuse(format!("expected a whole number, not {}", self.node.describe()))
            );
        };
        match self.node.word().is_some_and(|it| it.contains('.')) {
            true if self.is_item => return Err(self.refuse(NO_POINT.into())),
            true => self.found.borrow_mut().note(READ_WHOLE),
            false => {}
        }
        if self.node.text().is_some() && !self.is_key {
            self.found.borrow_mut().note("read quoted numbers as numbers");
        }
        number
            .deserialize_any(visitor)
            .map_err(|_| self.refuse(format!("{} is out of range", self.node.describe())))
    }
}

macro_rules! numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
            self.number(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'_, '_, '_> {
    type Error = Misfit;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        self.check_decoded()?;
        self.located(match &self.node.value {
            Value::Text(text) => visitor.visit_str(text),
            Value::Literal(word) => match word.parse::<serde_json::Value>() {
                Ok(value) => value.deserialize_any(visitor).map_err(de::Error::custom),
                Err(_) => visitor.visit_str(word),
            },
            Value::List(items) => SeqDeserializer::new(
                items.iter().map(|item| Self { is_item: true, ..self.of(item) }),
            )
            .deserialize_any(visitor),
            Value::Map(fields) => {
                let mut seen = BTreeSet::new();
                if let Some((key, _)) = fields.iter().find(|(key, _)| !seen.insert(key.word())) {
                    return Err(self.of(key).refuse(names::repeated(key)));
                }
                let pairs = fields
                    .iter()
                    .map(|(key, value)| (Self { is_key: true, ..self.of(key) }, self.of(value)));
                visitor.visit_map(MapDeserializer::new(pairs))
            }
        })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        let Value::Map(fields) = &self.node.value else {
            let (known, found) = (known.join(", "), self.node.describe());
            return Err(self.refuse(format!("expected an object with {known}, but found {found}")));
        };
        let mut pairs: Vec<(&str, Self)> = Vec::new();
        for (key, value) in fields {
            self.of(key).check_decoded()?;
            let exact = known.iter().find(|&&name| key.text() == Some(name));
            let Some(&name) =
                exact.or_else(|| known.iter().find(|name| names::is_named(key, name)))
            else {
                return Err(self.of(key).refuse(names::unknown(key, known)));
            };
            if pairs.iter().any(|(earlier, _)| *earlier == name) {
                return Err(self.of(key).refuse(names::repeated(key)));
            } else if exact.is_none() {
                self.found.borrow_mut().note(&format!("read {} as `{name}`", key.describe()));
            }
            pairs.push((name, self.of(value)));
        }
        let given = pairs.into_iter().filter(|(_, value)| !value.node.is_null());
        self.located(visitor.visit_map(MapDeserializer::new(given)))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        self.check_decoded()?;
        self.located(visitor.visit_enum(self.node.word().unwrap_or_default().into_deserializer()))
    }

    numbers!(deserialize_i16 deserialize_i32 deserialize_i64 deserialize_u32 deserialize_u64);

    serde::forward_to_deserialize_any! {
        bool i8 u8 u16 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct
        map identifier ignored_any
    }
}

impl IntoDeserializer<'_, Misfit> for Reader<'_, '_, '_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
