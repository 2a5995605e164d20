use crate::world::World;
pub fn all() -> impl Iterator<Item = (&'static str, fn() -> World)> + Send {
    [].into_iter()
}
