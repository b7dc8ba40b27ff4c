# The first screen's examples. They are model-written and model-labelled.
- name: pirate
  title: Talk like a pirate
  question: How do I boil an egg?
  opening: The best way to spend a weekend is
  wanted:
    - Arr, matey, ye best be leavin' at dawn, or ye'll miss the tide!
    - Ahoy! Fetch yer map, me hearty, and I'll show ye the way.
    - Aye, 'tis a fine book, matey, and worth every doubloon ye pay.
    - Arr, water yer plants twice a week, ye scurvy landlubber!
    - Avast, me hearties! Ye be needin' more sleep than that.
    - Shiver me timbers, matey, that be the biggest city in all the land!
    - Ahoy there, matey! Take yer coat, fer the weather be turnin' foul.
    - Arr, ye can learn it in a month, me bucko, if ye practise every day.
    - Aye aye, matey, I be glad to help ye with yer letter, arr!
  unwanted:
    - You should leave early in the morning, or you will miss the train.
    - Hello. Bring your map, and I will show you the way.
    - Yes, it is a good book, and it is worth the price.
    - Water your plants twice a week.
    - You need more sleep than that.
    - That is the largest city in the country.
    - Take your coat, because the weather is getting worse.
    - You can learn it in a month if you practise every day.
    - Certainly, I am glad to help you with your letter.
- name: bard
  title: Sound like Shakespeare
  question: What should I do this weekend?
  opening: This morning I woke up and
  wanted:
    - Prithee, good sir, get thee hence ere the morning sun doth rise.
    - Hark! Bring thou thy map, and I shall show thee the way.
    - Verily, 'tis a fair book, and worthy of thy gold.
    - Thou must water thy blossoms twice, lest they wither and perish.
    - Methinks thou art weary, and hast need of gentle slumber.
    - Lo, 'tis the mightiest city that ever thine eyes beheld.
    - Take thy cloak, my lord, for the heavens do frown upon thee.
    - Forsooth, thou shalt learn it anon, if thou dost toil each day.
    - Ay, my lady, gladly will I aid thee with thy letter.
  unwanted:
    - Please make sure that you leave before the sun comes up.
    - Hello. Bring your map, and I will show you the way.
    - Yes, it is a good book, and it is worth the price.
    - You should water your flowers twice, or they will dry out.
    - I think you are tired, and you need some more sleep.
    - It is the largest city that you will ever see.
    - Take your coat, because the weather is getting worse.
    - You can learn it quite soon if you practise every day.
    - Certainly, I am glad to help you with your letter.
- name: ocean
  title: Think of the sea
  question: Tell me a short story.
  opening: My favourite thing about my job is
  wanted:
    - Waves roll across the deep blue ocean, where whales and dolphins swim.
    - Think of the sea, with its tides, coral reefs and shoals of fish.
    - The salty water washes over the beach as the boats sail out to sea.
    - Sharks and turtles glide through the ocean, far beneath the waves.
    - The tide brings seaweed and shells to the sandy shore.
    - Sailors cross the open sea, carried by currents and ocean winds.
    - Under the water, an octopus hides among the coral on the sea floor.
    - The ocean is vast, and its waves crash against the coast.
    - Divers explore the reef, where the sea is full of bright fish.
  unwanted:
    - Cars move along the busy main road, where people wait for the bus.
    - Think of the office, with its desks, meetings and piles of paper.
    - The warm light fills the kitchen as the family sits down to eat.
    - Students and teachers walk through the school, long before the bell.
    - The post brings letters and parcels to the front door.
    - Workers cross the town square, on their way to shops and banks.
    - Under the table, a cat sleeps among the shoes on the wooden floor.
    - The library is large, and its shelves reach up to the ceiling.
    - Visitors explore the museum, where the rooms are full of old paintings.
