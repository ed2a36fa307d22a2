tessera_test(schedule SOURCES beam_search_test.cpp property_test.cpp scheduler_test.cpp USES tessera_schedule)
