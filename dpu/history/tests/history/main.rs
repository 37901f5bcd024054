mod journal;
mod stores;
