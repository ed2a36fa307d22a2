tessera_test(schedule SOURCES property_test.cpp scheduler_test.cpp USES tessera_schedule)
