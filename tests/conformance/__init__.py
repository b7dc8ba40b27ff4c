"""What every engine must do. A test module mixes these classes in, and supplies the fixture `served`."""
